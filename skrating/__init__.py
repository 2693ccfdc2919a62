"""Rating prediction with scikit-learn regressors on (user, item, time) frames."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from skrating._version import __version__ as __version__

if TYPE_CHECKING:
    from skrating._api import *  # noqa: F403
else:
    # scikit-learn, pandas and Numba take seconds to import, and `skrating --help` needs none.
    def __getattr__(name: str) -> Any:
        if name.isidentifier() and not name.startswith("_") and find_spec(f"{__name__}.{name}"):
            return import_module(f"{__name__}.{name}")
        if name == "__all__" or not name.startswith("_"):
            api = import_module(f"{__name__}._api")
            globals().update({key: getattr(api, key) for key in ("__all__", *api.__all__)})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
