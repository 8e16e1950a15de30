"""Sessions, arenas, quotas, deadlines and device turns. Knows no wire format and no driver."""
