import asyncio

from .measure import measure, table

print(table(asyncio.run(measure())))
