"""`make soak`: thousands of sessions against one daemon, in which nothing may grow."""
