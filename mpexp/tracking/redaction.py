"""Taking the credentials out of every URI in a text, before it is printed or logged."""

import re

DATABASES = ("postgresql", "postgres", "mysql", "mariadb", "mssql")
"""The database servers' schemes. Each may be followed by `+driver`."""

# SQLAlchemy takes a password with spaces, at which YAML may also break the line. A port is no password.
DATABASE_LOGIN = rf"(?:{'|'.join(DATABASES)})[\w+]*://[^\s:/@\[]*:(?!\d+(?:[/?\s'\",.;)]|$))[^@]{{0,200}}@"
URI = re.compile(rf"(?:{DATABASE_LOGIN}|[a-z][\w+]{{0,40}}://)\S*", re.IGNORECASE)
SECRET_OPTION = re.compile(r"(?<=[?&;])(?:[\w-]*(?:password|passwd|pwd|secret|token)|odbc_connect)=[^&]*&?", re.I)


def is_database_server(uri: str) -> bool:
    return uri.partition("://")[0].partition("+")[0].lower() in DATABASES


def redacted(text: str) -> str:
    """Gives `text` without the user names and passwords of any URI in it, before the host or among its options."""
    return URI.sub(_without_credentials, text) if "://" in text else text


def _without_credentials(match: re.Match[str]) -> str:
    # The quotation mark belongs to the YAML or the command line around the URI.
    uri = match[0].rstrip("'\"")
    bare, options = SECRET_OPTION.subn("", uri)
    bare = bare.rstrip("?&;") if options else bare
    if "@" in bare and is_database_server(bare):
        bare = _database_without_user(bare)
    else:
        bare = re.sub(r"(?<=://)(?:[^:/@\[]*:(?!\d+[/?])[^@]*@)?(?:[^/]*@)?", "", bare)
    return bare + match[0][len(uri) :]


def _database_without_user(uri: str) -> str:
    """Gives a database's URI without its user and password.

    Only SQLAlchemy's parser knows where the password ends: `/`, `?` and `#` may all be part of it.
    """
    from sqlalchemy.engine import URL, make_url

    try:
        url = make_url(uri)
        if "@" not in f"{url.host}{url.database}":
            return URL.create(
                url.drivername, None, None, url.host, url.port, url.database, url.query
            ).render_as_string()
    except ValueError:
        pass
    # A password that holds a bare `@`. Nobody can connect with it, but it is still a password.
    return f"{uri.partition('://')[0]}://{uri.rpartition('@')[2]}"
