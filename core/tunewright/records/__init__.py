"""What Tunewright stores, as typed and versioned records, and how it reads those of earlier releases."""
