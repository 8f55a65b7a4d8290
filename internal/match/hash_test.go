package match

import (
	"math"
	"strconv"
	"strings"
	"testing"

	"github.com/cespare/xxhash/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func weighted(name string, weight int) *Binding[string] {
	return &Binding[string]{Key: strconv.Itoa(weight), Name: name, Dest: name}
}

func hashOf(bindings ...*Binding[string]) Table[string] {
	tab := NewHash[string]()
	for _, b := range bindings {
		tab.Add(b)
	}
	return tab
}

// owners returns the destinations of the keys "0" to n-1.
func owners(tab Table[string], n int) (all []string) {
	for i := range n {
		all = tab.Match(all, strconv.Itoa(i), nil)
	}
	return all
}

func TestWeight(t *testing.T) {
	for key, want := range map[string]int{"1": 1, "+1": 1, "1000000": MaxWeight} {
		got, err := Weight(key)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
	for _, key := range []string{"", "0", "-1", " 1", "1.0", "heavy", "1000001"} {
		_, err := Weight(key)
		assert.ErrorContains(t, err, "from 1 to 1000000", key)
	}
}

func TestHashSharesFollowWeights(t *testing.T) {
	assert.Empty(t, owners(hashOf(), 1))
	share := map[string]int{}
	for _, name := range owners(hashOf(weighted("a", 1), weighted("b", 1), weighted("c", 3), weighted("d", 5)), 100_000) {
		share[name]++
	}
	for name, want := range map[string]int{"a": 10_000, "b": 10_000, "c": 30_000, "d": 50_000} {
		assert.InEpsilon(t, want, share[name], 0.03, name)
	}
}

func TestHashAgainstModel(t *testing.T) {
	tab := hashOf()
	for i := range 50 {
		tab.Add(weighted(strconv.Itoa(i), 1+i*i))
	}
	for key, got := range owners(tab, 2000) {
		want, best := 0, math.Inf(1)
		for i := range 50 {
			u := uniform(xxhash.Sum64String(strconv.Itoa(key)) + xxhash.Sum64String(strconv.Itoa(i)))
			if time := -math.Log(1-u) / float64(1+i*i); time < best {
				want, best = i, time
			}
		}
		require.Equal(t, strconv.Itoa(want), got)
	}
}

func TestHashDependsOnlyOnTheSet(t *testing.T) {
	want := owners(hashOf(weighted("a", 1), weighted("b", 2), weighted("c", 3)), 2000)
	assert.Equal(t, want, owners(hashOf(weighted("c", 3), weighted("a", 1), weighted("b", 2)), 2000))
	assert.Equal(t, want, owners(hashOf(weighted("c", 1), weighted("a", 1), weighted("b", 2), weighted("c", 3)), 2000),
		"the greatest weight counts")
}

func TestHashMovesKeysOnlyToTheNewcomer(t *testing.T) {
	tab, d := hashOf(weighted("a", 3), weighted("b", 3), weighted("c", 3)), weighted("d", 1)
	before, moved := owners(tab, 20_000), 0
	tab.Add(d)
	for i, name := range owners(tab, len(before)) {
		if name != before[i] {
			require.Equal(t, "d", name)
			moved++
		}
	}
	assert.InEpsilon(t, 2000, moved, 0.1)
	tab.Remove(d)
	assert.Equal(t, before, owners(tab, len(before)))
}

// A change here would reorder each key's messages when a broker is upgraded.
func TestHashIsStable(t *testing.T) {
	assert.Equal(t, "bcbccbcbccbbcbaa", strings.Join(owners(hashOf(weighted("a", 1), weighted("b", 2), weighted("c", 3)), 16), ""))
}
