"""The papers' Beauty and Yelp splits, from their pinned source."""

from pathlib import Path

from ..errors import InputError

SOURCE = "https://raw.githubusercontent.com/yaokunliu/SimRec/8056e95eac0376243628b44e18f9890a94527175/data"
CHECKSUMS = {
    "beauty": {
        "train": "0b82337ae0392dcc3e5fbddc26cb0bb4b3bb8617f6b4d9aefae63b72c5879550",
        "valid": "d9be744633c477ae57bbd160705a6df918a5f8d52c93a6514c98e9c6e06479d5",
        "test": "36a02e4162315850ab27e182ef37479bfd36d4735724ec1a53d85a9fc99edff3",
    },
    "yelp": {
        "train": "228c33d0f7b428de880a21b85840a0d647a254e9d63cd5a71b7a74a86a7135ca",
        "valid": "9e07630611ccea4aefaa84764354ab46559ee52434833aab37043c83722e00de",
        "test": "a1a705b1e99690800ef0c2b3b95e614f2974070a570f84e8f119dab303aa5721",
    },
}


def fetch_split_folder(name: str) -> Path:
    """Downloads what the cache lacks. The environment variable BIPCL_DATA moves the cache."""
    import pooch

    urls = {f"{name}/{part}.txt": f"{SOURCE}/{name.title()}/{name.title()}_{part}.txt" for part in CHECKSUMS[name]}
    registry = dict(zip(urls, CHECKSUMS[name].values(), strict=True))
    cache = pooch.create(pooch.os_cache("bipcl"), "", env="BIPCL_DATA", registry=registry, urls=urls)
    try:
        for file in urls:
            cache.fetch(file)
    except (OSError, ValueError) as error:
        cause = "a download does not match its checksum" if isinstance(error, ValueError) else type(error).__name__
        steps = "".join(f"\n  {url}\n    as {cache.abspath / file}" for file, url in urls.items())
        raise InputError(f"Could not fetch {name} ({cause}). Save these files yourself:{steps}") from error
    return cache.abspath / name
