"""The default fit: the approach, Newton's method, and the stream."""
