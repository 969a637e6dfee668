"""Small tools that every layer shares: input checks, table look-ups, sums and random draws."""
