// Runs `gradlint server` for the Python files of a window.
const { execFile } = require("node:child_process");
const { promisify } = require("node:util");
const vscode = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

const SETTING = "gradlint.path";
const DOCUMENTS = [
  { language: "python", scheme: "file" },
  { language: "python", scheme: "untitled" },
];

let client;
// Starts and stops wait for each other, so that two servers never run at once.
let pending = Promise.resolve();

function activate(context) {
  const outputChannel = vscode.window.createOutputChannel("gradlint");
  const restart = () => enqueue(() => stop().then(() => start(outputChannel)));
  context.subscriptions.push(
    outputChannel,
    vscode.commands.registerCommand("gradlint.restart", restart),
    vscode.workspace.onDidChangeConfiguration((change) => {
      if (change.affectsConfiguration(SETTING)) restart();
    }),
  );
  return restart();
}

function deactivate() {
  return enqueue(stop);
}

function enqueue(task) {
  pending = pending.then(task, task);
  return pending;
}

async function start(outputChannel) {
  const command = vscode.workspace.getConfiguration().get(SETTING);
  const options = { cwd: vscode.workspace.workspaceFolders?.[0].uri.fsPath };
  // The client would retry a wrong program five times, and never say what to do about it.
  try {
    await promisify(execFile)(command, ["server", "--help"], options);
  } catch (error) {
    outputChannel.appendLine(error.message);
    vscode.window.showErrorMessage(
      `Cannot run "${command} server". Install torch-gradlint, or set ${SETTING} to its program.`,
    );
    return;
  }
  client = new LanguageClient(
    "gradlint",
    "gradlint",
    { command, args: ["server"], options },
    { documentSelector: DOCUMENTS, outputChannel },
  );
  await client.start();
}

async function stop() {
  const stopping = client;
  client = undefined;
  if (stopping?.isRunning()) await stopping.dispose();
}

module.exports = { activate, deactivate };
