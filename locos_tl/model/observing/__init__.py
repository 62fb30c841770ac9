"""Recording attention, and what each head writes."""
