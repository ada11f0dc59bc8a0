const { workspace } = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

exports.activate = () => {
  const settings = workspace.getConfiguration("lanec");
  const server = { command: settings.get("command"), args: ["lsp"] };
  client = new LanguageClient("lanec", server, {
    documentSelector: [{ language: "step" }],
    initializationOptions: { config: settings.get("config") },
    synchronize: { fileEvents: workspace.createFileSystemWatcher("**/*.{step,json}") },
  });
  return client.start();
};

exports.deactivate = () => client?.stop();
