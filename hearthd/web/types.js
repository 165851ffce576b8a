// The shapes of what the server sends and the page stores. Only the type checker reads this file.

/**
 * Someone who has signed in on this browser.
 * @typedef {object} Account
 * @property {string} slot Names the account, and what is stored for it. It outlasts a change of key.
 * @property {string} server
 * @property {string} key A sign-in's secret, or a key that has not been traded for one yet.
 * @property {string} [browser] Ends the sign-in on the server.
 * @property {string} [invitation] The used one that led here.
 * @property {string} [person] An id.
 * @property {string} [name]
 * @property {boolean} [admin]
 * @property {boolean} [pin] The person has a PIN.
 * @property {string} [unlock] The token that the PIN bought.
 * @property {number} [pinChanging] Since when a tab has been waiting for a new PIN's token.
 */

/** @typedef {Pick<Account, "server" | "key" | "unlock" | "admin">} Credentials */

/**
 * @typedef {object} Key
 * @property {string} name
 * @property {number} created
 * @property {string[]} made
 * @property {boolean} link_only
 * @property {boolean} claimed
 */

/** @typedef {{ id: string, name: string }} Named */

/**
 * @typedef {object} Preferences
 * @property {string} system
 * @property {number | null} temperature
 * @property {number | null} length
 * @property {string} language
 * @property {string} model
 */

/**
 * The reply of GET /me. While `locked`, it has only the id and the name.
 * @typedef {object} Me
 * @property {string} id
 * @property {string} name
 * @property {boolean} [locked]
 * @property {string | null} key The key's name. A guest has none.
 * @property {boolean} admin
 * @property {boolean} is_setting_up
 * @property {string | null} last_admin
 * @property {Key[]} keys
 * @property {Preferences} preferences
 * @property {boolean} fixed_system_prompt
 * @property {{ used: number, limit: number | null }} storage
 * @property {string} url
 * @property {number | null} https_port
 * @property {boolean} pin
 * @property {string[]} hours
 * @property {boolean} within_hours
 * @property {number | null} left_today
 * @property {Named[]} libraries
 * @property {boolean} web_search
 * @property {number} utc_offset
 * @property {Named[]} others
 */

/**
 * @typedef {object} Model
 * @property {string} id
 * @property {string} kind
 * @property {string[]} features
 * @property {string[]} languages
 * @property {boolean} thinking_switch
 * @property {boolean} thinks_first
 * @property {string[]} former_names
 */

/** @typedef {{ id: string, name: string, picture: boolean, size: number }} StoredFile */

/**
 * A file in a draft, with what the server found when it tried the file on a model.
 * @typedef {StoredFile & { checkedFor?: string, problem?: string, unread?: string[] }} DraftFile
 */

/** @typedef {{ libraries?: string[], web?: boolean, whole?: boolean, done?: boolean }} Search */

/**
 * @typedef {object} Message
 * @property {string} id
 * @property {string | null} parent
 * @property {"user" | "assistant"} role
 * @property {string} content
 * @property {string} reasoning
 * @property {StoredFile[]} files
 * @property {string} state
 * @property {number} created
 * @property {string} [model]
 * @property {string} [code]
 * @property {string} [error]
 * @property {number} [tokens]
 * @property {number} [rate]
 * @property {number} [used]
 * @property {number} [context]
 * @property {number} [dropped]
 * @property {Search} [search]
 * @property {boolean} [think]
 */

/**
 * @typedef {object} StoredChat
 * @property {string} title
 * @property {string} leaf
 * @property {Message[]} messages
 * @property {string | null} [writing]
 * @property {string} [unsaved]
 */

/** @typedef {{ id: string, title: string, updated: number, pinned: boolean }} ListedChat */

/**
 * How the answer that is being written is getting on.
 * @typedef {object} Status
 * @property {boolean} loading
 * @property {number} queue_position
 * @property {number} [scans_done]
 * @property {number} [scans_total]
 * @property {number} [parts_done]
 * @property {number} [parts_total]
 * @property {number} prompt_done
 * @property {number} prompt_total
 * @property {number} tokens
 * @property {number} used
 * @property {number} context
 * @property {number} dropped
 */

/**
 * What the person has picked for a chat's next answer.
 * @typedef {object} Picks
 * @property {string | null} [after] The chat's newest answer at the time. A newer one ends these picks.
 * @property {string} [model]
 * @property {boolean} [think]
 * @property {string[]} [libraries]
 * @property {boolean} [web]
 */

/** @typedef {{ id: string, content: string, files?: StoredFile[] }} Edit */

/**
 * @typedef {object} Draft
 * @property {string} content
 * @property {DraftFile[]} files
 * @property {Picks} [picks]
 * @property {Edit} [edit] A question that is being rewritten.
 * @property {string} [refusal] Why the server did not take this text when it was sent.
 */

/**
 * Something in the outbox. `body` is what the server gets.
 * @typedef {object} Entry
 * @property {1} version
 * @property {string} name Unique in its chat. A later entry of the same name takes its place.
 * @property {string} chat
 * @property {number} time
 * @property {"ask" | "stop" | "change"} kind
 * @property {Record<string, any>} body
 * @property {StoredFile[]} [files] A question's.
 * @property {string} [editOf] The question of which this one is a new version.
 * @property {Entry} [takenBack] The message that a Stop has given back to the person.
 * @property {boolean} [tried] An attempt has begun, and may have arrived.
 */

export {};
