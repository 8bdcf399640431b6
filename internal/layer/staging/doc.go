// Package staging makes a layer directory appear whole or not at all.
package staging
