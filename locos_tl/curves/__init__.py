"""The one curve that every sweep gives, and its intervals."""
