"""The cpu back end: C and C++ functions, called inside the daemon."""
