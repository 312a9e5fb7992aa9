"""The page's style sheet. Light or dark follows the reader's system."""

STYLE = """
:root { color-scheme: light dark; --page: #fff; --panel: #f5f6f8; --edge: #dcdfe5; --ink: #1b1f27; --soft: #5b6472;
  --bad: #cf1238; --bad-tint: #fde8ec; --good: #14794a; --mono: ui-monospace, Menlo, Consolas, monospace; }
@media (prefers-color-scheme: dark) {
  :root { --page: #14171c; --panel: #1d2129; --edge: #343a46; --ink: #e6e8ec; --soft: #9aa3b2;
    --bad: #ff6b85; --bad-tint: #44202a; --good: #4cc98a; }
}
* { box-sizing: border-box; }
body { margin: 0 auto; padding: 24px 16px 48px; max-width: 1080px; background: var(--page); color: var(--ink);
  font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere; }
h1 { margin: 4px 0 14px; font-size: 24px; line-height: 1.25; }
h2 { margin: 26px 0 10px; font-size: 17px; }
h3 { margin: 0; font-size: 14px; }
code, pre, .tokens, .text { font: 13px/1.5 var(--mono); }
figcaption code { font-size: 12px; }
.note, figcaption, .keys { margin: 4px 0; color: var(--soft); font-size: 13px; }
dl { display: grid; grid-template-columns: max-content minmax(0, 1fr); gap: 5px 18px; margin: 0; }
dt { color: var(--soft); }
dd { margin: 0; }
dd.advice { font-weight: 600; }
dd code { user-select: all; }
pre { margin: 6px 0; padding: 10px 12px; border-radius: 6px; background: var(--panel); overflow-x: auto; }
.source { padding: 8px 0; }
.source > span { display: block; width: max-content; min-width: 100%; padding-right: 12px; }
.source i { display: inline-block; width: 4em; padding-right: 1em; color: var(--soft); font-style: normal;
  text-align: right; user-select: none; }
.source .hit { background: var(--bad-tint); box-shadow: inset 3px 0 var(--bad); }
.source + h3 { margin-top: 14px; }
.cards, .charts { display: grid; gap: 12px; grid-template-columns: repeat(auto-fit, minmax(min(100%, 300px), 1fr)); }
.charts { grid-template-columns: repeat(auto-fit, minmax(min(100%, 250px), 1fr)); }
.card { padding: 10px 12px; border-top: 3px solid var(--good); border-radius: 6px; background: var(--panel); }
.card.bad { border-color: var(--bad); }
.figures { display: flex; flex-wrap: wrap; gap: 8px 14px; margin-top: 8px; }
figure { margin: 0; }
.figures figure { flex: 1 1 146px; min-width: 0; }
figcaption strong { color: var(--bad); }
.picture { position: relative; max-width: 220px; }
.picture img { display: block; width: 100%; image-rendering: pixelated; outline: 1px solid var(--edge); }
.ring { position: absolute; width: 22px; height: 22px; margin: -11px; border: 2px solid #ff1744; border-radius: 50%;
  box-shadow: 0 0 0 1px #fff; }
.tokens > span, .tokens > mark { display: inline-block; margin: 1px; padding: 0 5px; border-radius: 4px;
  background: var(--page); outline: 1px solid var(--edge); outline-offset: -1px; }
.tokens > mark { background: var(--bad); color: var(--page); font-weight: 700; outline: 0; }
.label > span, .label > mark { padding: 2px 14px; font-size: 26px; }
.signal { width: 100%; height: 80px; background: var(--page); color: #2f7de1; }
.fill-bad { fill: var(--bad); }
.keys span { display: inline-block; margin-right: 10px; }
.keys i { display: inline-block; width: 10px; height: 10px; margin-right: 4px; border-radius: 2px;
  background: currentColor; }
.chart { max-width: 460px; }
.chart figcaption { color: var(--ink); font-weight: 600; }
.chart svg { display: block; width: 100%; overflow: visible; }
text { fill: var(--soft); font-size: 13px; }
polyline { fill: none; stroke: currentColor; stroke-width: 1.3; stroke-linejoin: round;
  vector-effect: non-scaling-stroke; }
polygon { fill: currentColor; opacity: .07; }
.dot { stroke: currentColor; stroke-width: 5; stroke-linecap: round; }
.cross { stroke: currentColor; stroke-width: 2; }
.grid { stroke: var(--edge); }
.fault { stroke: var(--soft); stroke-dasharray: 2 3; }
.limit { stroke: var(--bad); stroke-dasharray: 6 4; }
.lead { color: var(--bad); }
.c0 { color: #2f7de1; } .c1 { color: #1fa67a; } .c2 { color: #c99700; } .c3 { color: #8e6fe8; }
.c4 { color: #1ba3bd; } .c5 { color: #7f9a2b; } .c6 { color: #8490a3; } .c7 { color: #a9744f; }
.wide { margin: 6px 0 12px; overflow-x: auto; }
table { border-collapse: collapse; font-size: 14px; overflow-wrap: normal; }
th, td { padding: 3px 20px 3px 0; border-bottom: 1px solid var(--edge); text-align: left; }
th { color: var(--soft); font-weight: 400; }
@media (max-width: 560px) {
  h1 { font-size: 20px; }
  dl { display: block; }
  dt { margin-top: 8px; font-size: 13px; }
}
"""
