"""Distribution of rules from the database to every worker."""
