"""How often each solver solves a fit, and how often it claims to when it has not."""
