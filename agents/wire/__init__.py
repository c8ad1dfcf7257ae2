"""What passes between litellm and a provider.

litellm is always asked for a whole reply. Its request is turned into a streamed one here, and the stream
is joined into the answer that the provider would have sent whole. litellm's own streaming would guess the
usage that a server does not report, and fail a reply that repeats itself or that comes as plain JSON.
"""
