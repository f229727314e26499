"""onebit's interface is its command line and its HTTP routes; the modules in this package are private."""

__version__ = "0.3.0"
__all__ = ["__version__"]
