"""kvpool under other libraries. Each module needs its library installed."""
