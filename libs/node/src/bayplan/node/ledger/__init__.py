"""Records through which door each device is held, so that it is never held through both."""
