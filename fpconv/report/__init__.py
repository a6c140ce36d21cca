"""Reports for people: one `Document`, its terminal, page and notebook views, and text tools."""
