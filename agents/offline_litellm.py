"""litellm, set up to contact nothing but a model's endpoint. Import it from here, and late: it is slow."""

import logging
import os
import sys

# Without these it downloads a price list and a list of headers, and reads any .env file that it finds.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
os.environ["LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"] = "True"
os.environ["LITELLM_MODE"] = "PRODUCTION"
# Its Rust client would make requests where `agents.wire` cannot see them.
os.environ["LITELLM_RUST"] = "False"
# A model that repeats itself has made a mistake of its own, and is not to be retried for free.
os.environ["REPEATED_STREAMING_CHUNK_LIMIT"] = str(sys.maxsize)
# The AWS and Google clients look for credentials at a metadata address. A user can opt in to that.
os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
os.environ.setdefault("NO_GCE_CHECK", "true")

import litellm

litellm.disable_hf_tokenizer_download = True
litellm.suppress_debug_info = True
# A parameter that is dropped silently would change an experiment behind its author's back.
litellm.drop_params = False
# Its log can quote a provider's answer, and a provider's answer can quote the key.
for _name in ("LiteLLM", "LiteLLM Router", "LiteLLM Proxy"):
    logging.getLogger(_name).disabled = True


def _stop_config_downloads() -> None:
    """No setting stops it from fetching a `huggingface/` model's config file for a length that we never use.

    This is the only private name of litellm's that kernelsweep touches.
    """
    litellm.utils._get_max_position_embeddings = lambda model_name: None


_stop_config_downloads()

__all__ = ["litellm"]
