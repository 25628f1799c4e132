"""Tools that find memory bugs and show who holds what."""
