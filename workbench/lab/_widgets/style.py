"""The style sheet of the panel and the browser."""

# The colours are JupyterLab's own where it defines them, so that dark themes work.
STYLE = """<style>
.wb-card { --wb-line: var(--jp-border-color2, #e0e3e8); --wb-soft: var(--jp-ui-font-color2, #69727d);
  --wb-wash: color-mix(in srgb, var(--wb-line) 30%, transparent);
  box-sizing: border-box; width: 100%; max-width: 960px; padding: 14px 18px; gap: 8px;
  border: 1px solid var(--wb-line); border-radius: 8px; }
.wb-card .wb-card { border: 0; border-top: 1px solid var(--wb-line); border-radius: 0; padding: 12px 0 0; }
.wb-card .jupyter-widgets { margin: 0; }
.wb-card .widget-box { overflow: visible; }
.wb-card .widget-html-content { line-height: 1.4 !important; min-width: 0; }
.wb-title { font-size: 17px; font-weight: 600; margin-right: 10px; }
.wb-soft, .wb-help, .wb-name { color: var(--wb-soft); overflow-wrap: anywhere; }
.wb-help, .wb-name { font-size: 11px; }
.wb-controls { grid-template-columns: repeat(auto-fill, minmax(200px, 1fr)); gap: 8px 18px; }
.wb-control { min-width: 0; position: relative; padding-top: 19px; }
.wb-control .widget-label { position: absolute; top: 0; left: 0; width: 100% !important; height: 18px;
  line-height: 18px; text-align: left !important; font-size: 12px; font-weight: 600; }
.wb-control .widget-inline-hbox { position: static; }
.wb-with-slider { display: grid; grid-template-columns: minmax(76px, 2fr) 3fr; align-content: start; }
.wb-with-slider > * { min-width: 0; }
.wb-with-slider > .widget-html { grid-column: 1 / -1; }
.wb-with-slider .slider-container { margin: 0 8px 0 16px; }
.wb-stacked { grid-template-columns: 1fr; }
.wb-stacked .slider-container { margin: 0 8px; }
.wb-card input { text-overflow: ellipsis; }
.wb-refusal { color: var(--jp-error-color1, #c2362f); }
.wb-hint { padding: 5px 10px; border-left: 3px solid #e0a800; background: rgb(224 168 0 / 13%);
  overflow-wrap: anywhere; }
.wb-card input, .wb-card select, .wb-card textarea, .wb-card button { border-radius: 4px; }
body[data-jp-theme-light="false"] .wb-card, .vscode-dark .wb-card { color-scheme: dark; }
.wb-card .widget-dropdown > select { appearance: auto; padding-right: 0; background-image: none !important; }
.wb-card.wb-reminder { max-width: none; height: 46px; margin: 0; padding: 0 18px; gap: 14px; align-items: center;
  border-width: 0 0 1px; border-radius: 0; white-space: nowrap; overflow: hidden; background: rgb(224 168 0 / 13%); }
.wb-reminder > * { flex-shrink: 0; }
.wb-reminder .wb-title { font-size: 14px; }
.wb-actions { align-items: center; gap: 8px; flex-wrap: wrap; }
.wb-status { display: inline-block; padding: 2px 10px; margin: 0 8px 0 4px; border-radius: 10px; font-weight: 600;
  background: var(--wb-wash); }
.wb-running, .wb-compiling { color: #fff; background: #1f6fc4; }
.wb-finished { color: #fff; background: #2b7d3f; }
.wb-stopping, .wb-stopped, .wb-interrupted { color: #3d2c00; background: #f5cd66; }
.wb-failed { color: #fff; background: #c2362f; }
.wb-card .widget-hprogress { height: 5px; width: 100%; }
.wb-card .widget-hprogress .progress { height: 5px; margin: 0; border-radius: 3px; overflow: hidden; }
.wb-card .wb-frame { display: block; overflow-x: auto; }
.wb-card .wb-picture { display: block; width: 100%; min-width: 700px; max-width: none; height: auto; }
body[data-jp-theme-light="false"] .wb-picture, .vscode-dark .wb-picture { filter: invert(0.933) hue-rotate(180deg); }
.wb-empty { display: grid; place-items: center; height: 72px; color: var(--wb-soft); background: var(--wb-wash);
  border-radius: 4px; }
.wb-tiles { display: flex; flex-wrap: wrap; gap: 6px; }
.wb-tile { flex: 1 1 85px; padding: 5px 10px; border-radius: 4px; background: var(--wb-wash); }
.wb-value { font-size: 16px; font-variant-numeric: tabular-nums; overflow-wrap: normal; word-break: normal; }
.wb-card pre { margin: 0; padding: 8px 10px; max-height: 16em; overflow: auto; white-space: pre-wrap;
  word-break: normal; overflow-wrap: anywhere; font-size: 12px; line-height: 1.4; border-radius: 4px;
  background: var(--wb-wash); }
.wb-block { margin-top: 8px; }
.wb-problem { padding: 8px 10px; border-left: 3px solid #c2362f; background: rgb(194 54 47 / 9%);
  white-space: pre-wrap; overflow-wrap: anywhere; }
.wb-card summary { cursor: pointer; color: var(--wb-soft); }
.wb-list select { width: 100%; font: 12px var(--jp-code-font-family, monospace); }
.wb-list option { padding: 2px 4px 2px 6ch; text-indent: -5.5ch; white-space: normal; overflow-wrap: anywhere; }
.wb-orphaned { display: none; margin-top: 8px; padding: 8px 10px; background: var(--wb-wash); }
.wb-card.jupyter-widgets-disconnected .wb-orphaned { display: block; }
.wb-card.jupyter-widgets-disconnected > :not(:first-child, .wb-frame, .wb-kept) { display: none; }
.wb-card.jupyter-widgets-disconnected::before, .wb-card .jupyter-widgets-disconnected::before { display: none; }
</style>"""
