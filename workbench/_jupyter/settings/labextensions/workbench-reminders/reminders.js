// A kernel can draw only in a cell's output, which a reload, a cleared output or a deleted cell takes away. So while a
// job runs, its panel keeps announcing a small widget with its status and Stop button (lab/_widgets/panel.py), and this
// extension puts that widget above the notebook for as long as the panel itself is not on the page.
(() => {
  const WIDGET = "application/vnd.jupyter.widget-view+json";
  const PATIENCE_MS = 1000; // a panel takes a moment to appear
  const FAREWELL_MS = 3000; // time to read how the job ended

  function watch(notebook) {
    const reminders = new Map();

    function make(id) {
      const view = notebook.content.rendermime.createRenderer(WIDGET);
      const reminder = { view, seenAt: Infinity };
      view.node.style.minHeight = "46px";
      view.renderModel({ data: { [WIDGET]: { model_id: id } } }).then(() => (reminder.seenAt = Date.now()));
      reminders.set(id, reminder);
      return reminder;
    }

    function onMessage(_, { content }) {
      const news = content.data?.content?.workbench_reminder;
      if (!news) return;
      const reminder = reminders.get(content.comm_id) ?? make(content.comm_id);
      const panels = [...notebook.content.node.getElementsByClassName(news.panel_class)];
      if (news.has_ended) {
        reminders.delete(content.comm_id);
        setTimeout(() => reminder.view.dispose(), FAREWELL_MS);
      } else if (!notebook.isVisible || panels.some((panel) => panel.checkVisibility())) {
        reminder.view.parent = null;
        reminder.seenAt = Date.now();
      } else if (!reminder.view.parent && Date.now() - reminder.seenAt > PATIENCE_MS) {
        notebook.contentHeader.addWidget(reminder.view);
      }
    }

    function forget() {
      reminders.forEach(({ view }) => view.dispose());
      reminders.clear();
    }

    const session = notebook.sessionContext;
    session.iopubMessage.connect(onMessage, notebook);
    session.kernelChanged.connect(forget, notebook);
    session.statusChanged.connect((_, status) => /restarting|dead/.test(status) && forget(), notebook);
    notebook.disposed.connect(forget);
  }

  const plugin = {
    id: "workbench-reminders:plugin",
    autoStart: true,
    activate: (app) => app.docRegistry.addWidgetExtension("Notebook", { createNew: watch }),
  };

  // This is the container that JupyterLab loads a prebuilt extension from. Nothing is imported, so nothing is built.
  window._JUPYTERLAB ??= {};
  window._JUPYTERLAB["workbench-reminders"] = { init() {}, get: async () => () => plugin };
})();
