"""Plain data that every feature shares: errors, formats, schemes, rounding and gates."""
