"""From the outcomes of many audits to one verdict a policy. Imports no framework."""
