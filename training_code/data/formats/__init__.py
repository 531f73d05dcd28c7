"""A reader for each way that people save a table. `tables` chooses between them."""
