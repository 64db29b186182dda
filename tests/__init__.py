"""A real package, so that a stray `tests` in site-packages cannot hide this one."""
