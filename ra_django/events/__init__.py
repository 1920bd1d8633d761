"""Recording of refusals and traffic from every worker to the database."""
