"""The compiler's passes. Each is a function from a program to a program."""
