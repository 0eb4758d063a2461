"""Describes why a download from the Hugging Face hub failed."""

from icfg.runtime.errors import describe


def describe_hub_error(repository: str, error: Exception, filename: str | None = None) -> str:
    """Return the message for `error`. `repository` is a model if `filename` is given, and otherwise a dataset."""
    from huggingface_hub import errors

    if filename is None:
        kind, url_path, not_local = "data set", f"datasets/{repository}", f"{repository} does not exist here"
        failure = "is not completely cached, and could not be downloaded from the Hugging Face hub"
    else:
        kind, url_path, not_local = "model", repository, f"{repository} is not a folder"
        failure = f"and its {filename} is not in the cache and could not be downloaded"
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repository} is a gated {kind}; accept its terms at https://huggingface.co/{url_path}, "
            "then log in with `hf auth login` or set HF_TOKEN"
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{not_local}, and the Hugging Face hub shows no {kind} of that name; "
            f"check the name, or for a private {kind} log in with `hf auth login`"
        )
    if isinstance(error, OSError) and error.filename:
        return f"{repository} could not be downloaded: {describe(error)}; set HF_HOME to a writable directory"
    return (
        f"{not_local}, {failure} ({describe(error)[:120]}); check the name and the network, or download it elsewhere "
        "and give its folder"
    )
