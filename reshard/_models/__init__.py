"""Model families and the frameworks' names for their parameters, as data."""
