"""The Python side of the guard, which stops running code. `linux/guard.h` says how."""
