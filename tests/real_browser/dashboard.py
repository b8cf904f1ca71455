"""Traffic for the dashboard to show, and ways around its pages."""

from playwright.async_api import expect

from tests.insight.agent import Agent

expect.set_options(timeout=30_000)

PHONE = {"width": 380, "height": 700}


async def play(fleet, router, agent=None):
    """Six turns, of which the fifth is a break."""
    agent = agent or Agent("own id")
    for turn in range(1, 7):
        if turn == 5:
            agent.fields["tools"].pop(0)
        reply = await fleet.say(router, agent, agent.headers)
    return reply


async def find(page, id):
    await page.get_by_label("Find a session").fill(id)
    await page.keyboard.press("Enter")


def section(page, name):
    return page.get_by_role("region", name=name, exact=True)


def rows(page, name):
    return section(page, name).locator("tbody tr")


def node_row(page, engine):
    return rows(page, "Nodes").filter(has_text=engine.name)
