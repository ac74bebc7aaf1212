"""A Scrapy crawl that stores each page with a call of its own. Arguments: URL INDEX SITE."""

import sys

from opensearchpy import AsyncOpenSearch
from scrapy import Spider
from scrapy.crawler import AsyncCrawlerProcess

url, index, site = sys.argv[1:]


class Pages(Spider):
    name = "pages"
    start_urls = (site,)

    def parse(self, response):
        if number := response.css("h1::text").get():
            yield {"n": int(number), "text": response.css("p::text").get()}
        yield from response.follow_all(css="a")


class Store:
    def open_spider(self):
        self.client = AsyncOpenSearch(url, timeout=120)

    async def process_item(self, item):
        reply = await self.client.index(index=index, body=item)
        assert reply["result"] == "created", reply
        return item

    async def close_spider(self):
        await self.client.close()


process = AsyncCrawlerProcess(
    {
        "ITEM_PIPELINES": {Store: 1},
        "CONCURRENT_REQUESTS_PER_DOMAIN": 16,
        "LOG_LEVEL": "WARNING",
        # Each of these would open a port or could reach beyond the site.
        "COOKIES_ENABLED": False,
        "HTTPPROXY_ENABLED": False,
        "REMOTE_CONTROL_ENABLED": False,
        "TELNETCONSOLE_ENABLED": False,
    }
)
crawler = process.create_crawler(Pages)
process.crawl(crawler)
process.start()
# Scrapy only logs an exception in a pipeline.
assert not crawler.stats.get_value("log_count/ERROR"), crawler.stats.get_stats()
