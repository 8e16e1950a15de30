"""Which configurations to try, the journal of those that were, and which one wins."""
