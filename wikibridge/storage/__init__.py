"""How state is kept on disk, whatever that state means.

- `lock`: one process at a time writes in a folder, and holds its lock for as long as it runs.
- `database`: a SQLite file has a `Schema`, which is a list of migrations. The writer applies those
  that the file lacks, in one transaction. A reader changes nothing and takes the file as it is.
- `postgres`, `session`: a PostgreSQL database in a file's place, which takes the same statements.
- `lease`: one process at a time writes such a database, from whichever host.
- `files`: any other file is written beside its place and then renamed into it.
- `backup`: copies files out with their checksums, and puts them back all or none.

A failure is a StoreError that names its real cause. A file is called damaged only if its content is
wrong, because the advice for that, to restore or to start afresh, would lose a sound one.
"""
