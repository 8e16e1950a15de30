"""Who may connect: certificates, tokens, and the instance folder that holds them."""
