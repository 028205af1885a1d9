"""The filters, which leave documents out of a selection."""
