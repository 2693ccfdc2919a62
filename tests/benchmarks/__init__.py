"""Speed, memory and accuracy beside other libraries. See README.md."""
