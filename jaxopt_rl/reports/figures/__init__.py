"""The figures. Only these modules and the page import matplotlib."""
