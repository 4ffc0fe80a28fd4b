"""Taking units off for code that needs bare numbers, and putting them back on."""
