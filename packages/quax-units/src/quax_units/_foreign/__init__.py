"""Reading other libraries' quantities and units."""
