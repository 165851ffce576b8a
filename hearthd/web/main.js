// Starts the page. tab.js is the place to begin reading.

import { Tab } from "./tab.js";

new Tab().start();
