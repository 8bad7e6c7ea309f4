"""The built-in sources, one module each. A module is imported when an inventory names it."""
