"""Pure array functions. Every choice that depends on the hardware is made in this package."""
