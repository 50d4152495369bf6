"""Values and decisions: no network, disk or clock."""
