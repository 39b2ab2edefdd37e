"""All that runs inside the user's job. It imports only the standard library, and can end nothing."""
