"""`tilewright bench`: times the operators beside their peers and the machine's limits."""
