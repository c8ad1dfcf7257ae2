"""What passes between litellm and a provider.

litellm asks for a stream, joins it and prices it. `exchange` sees each answer first, `answer` reads it,
and `mends` puts right the fields that litellm would lose or fail on.
"""
