"""Result records, and the report that is a pure function of them."""
